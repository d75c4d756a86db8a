# A product of reflections, one for each token between key and query.
posenc = "path"
