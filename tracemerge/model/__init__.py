"""The types and file formats that the stages share. Import the module you need: some load pandas."""
