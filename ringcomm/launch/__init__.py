"""Starting ranks as processes on this machine, and supervising them until they exit."""
