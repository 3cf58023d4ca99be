# The hooks run the tools that `make lint` installs, so they use the locked versions and download nothing.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^tracemerge/.*\.[ch]$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^tracemerge/.*\.py$
        pass_filenames: false
      - id: imports
        name: data flows one way
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^tracemerge/.*\.py$
        pass_filenames: false
      - id: docs
        name: the manual builds
        entry: .venv/bin/mkdocs build
        language: system
        files: \.md$|^mkdocs\.yml$
        pass_filenames: false
