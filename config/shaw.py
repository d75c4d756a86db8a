# A trained vector per clipped distance, scored against the query.
posenc = "shaw"
