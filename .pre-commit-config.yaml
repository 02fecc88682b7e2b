# The checks are those of CI, from the project's own environment, so their versions cannot drift apart.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import contract
        entry: python run.py lint
        language: python
        pass_filenames: false
        files: \.py$|^pyproject\.toml$
      - id: stored-files
        name: the stored files in tests/data are never made again
        entry: git diff --cached --exit-code --stat --diff-filter=DM -- tests/data
        language: system
        pass_filenames: false
        always_run: true
