"""The planner's cost model on hardware that is only described. Everything here is simulated."""
