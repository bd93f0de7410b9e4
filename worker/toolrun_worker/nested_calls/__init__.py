"""Lets running code call the executor's tools and host functions. `protocol.nested_calls` defines the messages.

- `functions`: the objects that the code calls, and the rewrite that lets it await them
- `client`: sends the calls and waits for their replies

The checks in this package only give the code clear errors. The host enforces every limit itself.
"""
