"""Proves that modules are stateless: no call can affect another, so replicas give the results of a single process.

The proof is an allow list. It holds if the code can reach only its arguments, the objects that it creates during a
call, constants, and the library names in `allow_list`, and if it has no way to modify a function, class or module.
It protects results, and is not a security boundary.

allow_list   the library names and attributes that hold no state
scopes       what each name of a module refers to
import_time  checks that importing a module only defines functions, classes and constants
references   checks each use of a name or an attribute
proof        runs both checks, and reports the first line that fails
"""
