"""The scheduler: a lane's step loop, and the queue that feeds it."""
