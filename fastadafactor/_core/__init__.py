"""The course of a step, for every front end and backend."""
