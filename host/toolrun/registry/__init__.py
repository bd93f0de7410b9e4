"""Remote package registries: a REST service, or a directory on a static file server.

client     `ToolsRegistrySDK`, the HTTP client
source     `RegistrySource`, the registry as a tool source
packing    builds reproducible bundles and static registries
templates  creates a package for `toolrun new`
errors     converts the exceptions of lower layers to public errors
"""

# The file in which a static registry lists its records. `packing` writes it, and `client` reads it.
INDEX_FILENAME = "index.json"
