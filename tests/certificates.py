"""Certificates from openssl."""

import ssl
import subprocess
from pathlib import Path


def certificate(folder, name, *flags):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/CN={name}", "-out", name, "-keyout", f"{name}.key", *flags]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / name


def issue(authority, name, names="IP:127.0.0.1"):
    flags = ["-CA", authority, "-CAkey", key(authority), "-addext", "basicConstraints=CA:FALSE"]
    return certificate(authority.parent, name, *flags, "-addext", f"subjectAltName={names}")


def key(certificate):
    return Path(f"{certificate}.key")


def context(authority, own=None):
    made = ssl.create_default_context(cafile=authority)
    made.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if own:
        made.load_cert_chain(own, key(own))
    return made
