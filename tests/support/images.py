"""Builds the Dockerfile with buildah, in a store of its own. It needs root, and pulls no image."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMAGE = "omnistage:0.1.0"
PAUSE = "pause:1"
_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tmp").mkdir(parents=True, exist_ok=True)

    def command(self, *words):
        """In a mount namespace, so that no mount outlives it."""
        places = f"--root={self.folder}/images", f"--runroot={self.folder}/run", "--storage-driver=overlay"
        return ["unshare", "--mount", "env", f"TMPDIR={self.folder}/tmp", "buildah", *places, *map(str, words)]

    def __call__(self, *words):
        ran = subprocess.run(self.command(*words), capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
        return ran.stdout

    def build(self, name, context, *flags):
        # Only Docker's format has a health check.
        self("build", "--format=docker", "--isolation=chroot", "--pull-never", f"--tag={name}", *flags, context)

    def build_base(self):
        """Debian with this Python, which reaches packages as this machine does; and the image that holds a pod open."""
        context = self.folder / "base"
        root = context / "root"
        context.mkdir()
        # Debian's own Python is too old, but brings the libraries that this one may link.
        packages = "--include=ca-certificates,python3"
        debootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", root]
        subprocess.run(debootstrap, check=True, capture_output=True)
        shutil.rmtree(root / "var/cache/apt")
        python = Path(sys.base_prefix).resolve()
        assert python != Path("/usr"), "the image copies this Python, which must have a folder of its own"
        shutil.copytree(python, root / python.relative_to("/"), symlinks=True, dirs_exist_ok=True)
        shutil.copy(_CERTIFICATES, root / _CERTIFICATES.relative_to("/"))
        settings = "".join(f'ENV {name}="{value}"\n' for name, value in os.environ.items() if name.startswith("PIP_"))
        base = f"FROM scratch\nCOPY root /\nENV PATH={python}/bin:/usr/sbin:/usr/bin\n{settings}"
        (context / "Dockerfile").write_text(base)
        self.build("base", context)
        shutil.rmtree(root)
        (context / "Dockerfile").write_text('FROM base\nUSER 65535\nENTRYPOINT ["sleep", "infinity"]\n')
        self.build(PAUSE, context)

    def build_omnistage(self, name=IMAGE, context=ROOT):
        wheels = [f"--volume={folder}:{folder}:ro" for folder in os.environ.get("PIP_FIND_LINKS", "").split()]
        self.build(name, context, "--layers", "--build-arg=BASE=base", *wheels)
