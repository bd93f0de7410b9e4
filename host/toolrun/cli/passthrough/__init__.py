"""Connects a sandboxed command to the stdio and the signals of this process, for `toolrun sandbox`.

    stdin  --InputRelay--> pipe --> command --> pipes --OutputRelay--> stdout, stderr
    signals --> handshake socket --> worker --> command

The command holds only pipes. The host creates them, and sends the command's ends on the worker's handshake socket. It
never reads from that socket.

runner   sends the call, and runs the other modules while it is pending
relays   copies bytes between the user's descriptors and the pipes
signals  forwards signals
denials  prints each denial when it occurs
"""
