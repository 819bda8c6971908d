"""What runs in a shipped directory. It is copied there, with every module that it imports."""
