"""What each array library needs so that its transformations see a fold."""
