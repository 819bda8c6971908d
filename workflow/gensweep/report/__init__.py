"""What people read: the HTML report and its Markdown summary."""
