"""The real scheduler and selector on a simulated clock, between workers that only follow a trace and cost tables."""
