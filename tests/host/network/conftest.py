from support.interception import harness, server_certificate

__all__ = ["harness", "server_certificate"]
