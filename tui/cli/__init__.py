"""The commands. Textual is imported only to open a screen."""
