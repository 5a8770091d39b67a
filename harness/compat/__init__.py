"""What differs between versions of torch and between operating systems, and torch's private names."""
