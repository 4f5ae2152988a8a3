"""The `SummaryWriter` facade, and the state and the thread behind it."""
