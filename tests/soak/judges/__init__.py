"""What "right" means. A judge takes one problem of a case, and yields each fault that it finds."""
