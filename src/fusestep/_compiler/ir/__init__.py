"""The typed graph that the compiler works on, and that back ends receive."""
