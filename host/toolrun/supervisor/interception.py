"""Prepares the start of a worker whose policy has secrets or HTTP rules, for which the egress proxy intercepts TLS."""

from msgspec.structs import replace

from toolrun.network.certificates import get_ca_certificate_pem
from toolrun.network.worker_secret import WorkerSecret
from toolrun.policy import Policy
from toolrun.supervisor.secret_masking import SecretMasker
from toolrun_runtimes.environments.ca_bundle import create_ca_bundle
from toolrun_runtimes.launch import Interpreter
from toolrun_worker.paths import remove_nested_paths
from toolrun_worker.protocol.messages import StartRequest


def prepare_interception(
    request: StartRequest, tool_name: str, policy: Policy, interpreter: Interpreter
) -> tuple[StartRequest, list[WorkerSecret]]:
    """Return `request` with the proxy's CA and with placeholders for all secrets, and those secrets for the proxy.

    Raises:
        InvalidPolicy: A secret has no valid value.
    """
    masker = SecretMasker(policy, tool_name)
    request, config = masker.mask_start_request(request), request.sandbox_config
    env = {name.decode(errors="replace"): value.decode(errors="surrogateescape") for name, value in request.env.items()}
    bundle_path, variables = create_ca_bundle(get_ca_certificate_pem(), interpreter, env, config.cwd)
    config.readable_paths = remove_nested_paths([*config.readable_paths, bundle_path])
    bundle_env = {name.encode(): value.encode(errors="surrogateescape") for name, value in variables.items()}
    return replace(request, env=request.env | bundle_env), masker.worker_secrets
