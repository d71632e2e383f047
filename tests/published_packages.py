"""Downloads packages that only the tests on demand need."""

import os
import subprocess
import sys

PINS = """
bitsandbytes==0.51.0 --hash=sha256:9ba3e1fdb5744408447501cdd47f65a348fe32701f4e93dc15e4896bff678fe4
einops==0.8.2 --hash=sha256:54058201ac7087911181bfec4af6091bb59380360f069276601256a76af08193
prodigyopt==1.1.2 --hash=sha256:4f8f79f71d37e4a501527fc30ecc847731369dc7cbe12e6a178157924e30ce03
pytorch_optimizer==4.1.2 --hash=sha256:2e3436bc98ce6018b3fc6eebb3aa17eecf90ccddda293cdc58a699c7cbc48dec
schedulefree==1.4.1 --hash=sha256:21602d3a0d35ee190152e3d56f547ea725d316310bd198fa6108f8039386b242
"""  # noqa: E501


def install_in(directory):
    (directory / "pins.txt").write_text(PINS)
    install = ["install", "--quiet", "--no-deps", "--only-binary=:all:", "--target", directory]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, "-r", directory / "pins.txt"], check=True
    )
    sys.path.insert(0, str(directory))
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there.
