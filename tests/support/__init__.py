"""What the tests share: a slow device, event readers, child processes and servers."""
