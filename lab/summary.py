def summarize(*a):
    return ""
