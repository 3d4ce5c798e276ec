"""Starting ranks as processes of this machine, and seeing them to their end."""
