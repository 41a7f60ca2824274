"""What later versions must keep: names that programs use, and data that users have stored."""
