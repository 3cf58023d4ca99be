"""Reports for people.

`result`, `diff`, `compare` and `inputs` each describe their subject once, as a `document.Document`. The modules in
`render` lay any document out for a terminal, Markdown, a page or LaTeX, and `paper` writes a paper's folder from one.
"""
