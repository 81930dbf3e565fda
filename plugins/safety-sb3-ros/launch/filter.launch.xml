<launch>
  <arg name="filter" description="The filter's file"/>
  <arg name="topics" description="The YAML file that names the topics and fields"/>
  <arg name="use_sim_time" default="false"/>

  <node pkg="safety_sb3_ros" exec="safety_filter" output="screen">
    <param name="filter" value="$(var filter)"/>
    <param name="topics" value="$(var topics)"/>
    <param name="use_sim_time" value="$(var use_sim_time)"/>
  </node>
</launch>
