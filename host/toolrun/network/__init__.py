"""Enforces network grants by hostname. All connections of such a tool go through an egress proxy in the host process.

rules            parses host patterns and HTTP rules, and matches destinations against them
url_paths        validates request paths and matches them against path patterns
proxy            `EgressProxy`: accepts a worker's connections and relays their data
request_parser   parses and rewrites HTTP proxy requests
connector        resolves, validates and connects to a destination
dns              answers DNS queries with synthetic addresses
rejections       the reports of what the proxy rejected
worker_secret    a secret as the proxy receives it

Only a policy with a secret or an HTTP rule imports these:

interception     `Interceptor`: the TLS handshakes with the tool and with the server
certificates     the in-memory certificate authority
streams          byte streams with and without TLS
http_relay       relays the HTTP messages of one connection
request_filter   applies rules and secrets to each request
request_rules    rejects ambiguous requests, and matches the others against rules
substitution     replaces placeholders with values
response_filter  removes secrets from a response
echo_filter      finds the encoded forms of a secret in a stream
content_codings  decodes and encodes compressed bodies
byte_ranges      widens `Range` requests so that they can be scanned
"""
