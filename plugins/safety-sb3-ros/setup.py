"""For pip and for colcon."""

from setuptools import setup

NAME = "safety_sb3_ros"

setup(
    name="safety-sb3-ros",
    version="0.1.0",
    description="A safety_sb3 filter as a ROS 2 node",
    license="MIT",
    python_requires=">=3.10",
    packages=[NAME],
    package_data={NAME: ["py.typed"]},
    install_requires=["numpy>=1.21.6", "onnxruntime>=1.20", "ruamel.yaml>=0.17.16"],
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", ["launch/filter.launch.xml"]),
    ],
    entry_points={"console_scripts": [f"safety_filter = {NAME}.node:main"], "safety_sb3": [f"ros = {NAME}.plugin"]},
)
