<?xml version="1.0"?>
<package format="3">
  <name>safety_sb3_ros</name>
  <version>0.1.0</version>
  <description>A safety_sb3 filter as a ROS 2 node</description>
  <maintainer email="none@example.invalid">The safety_sb3 project</maintainer>
  <license>MIT</license>

  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>std_srvs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
