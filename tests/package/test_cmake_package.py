import shutil
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build" / "release"


def test_an_outside_project_trains_against_the_installed_package(cluster, tmp_path):
    source = shutil.copytree(Path(__file__).with_name("consumer"), tmp_path / "source")
    package, build = tmp_path / "moved", tmp_path / "build"
    cluster.spawn(["cmake", "--install", BUILD, "--prefix", tmp_path / "package"]).succeeds()
    (tmp_path / "package").rename(package)
    configure = ["cmake", "-G", "Ninja", "-S", source, "-B", build, f"-Dgradwire_ROOT={package}"]
    cluster.spawn(configure, {"CXX": "g++"}).succeeds()
    cluster.spawn(["cmake", "--build", build]).succeeds(600)

    cluster.spawn([package / "bin" / "gradwire-worker", "--version"]).succeeds()
    server = cluster.server(env={"PATH": str(package / "bin")})
    place = {"GRADWIRE_SERVER": server.address, "WORLD_SIZE": "2"}
    workers = [cluster.spawn([build / "consumer"], place) for _ in range(2)]
    (output,) = {worker.succeeds().stdout for worker in workers}
    assert float(output.split()[0]) == pytest.approx(3, abs=0.01)
