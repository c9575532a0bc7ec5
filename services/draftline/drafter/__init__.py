"""The Drafter service and the drafter families."""
