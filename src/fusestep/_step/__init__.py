"""The one pipeline that every optimizer's step goes through, and the declaration that drives it."""
