# A fixed penalty, linear in distance.
posenc = "alibi"
