<?xml version='1.0' encoding='utf-8'?>
<testsuites name="stablab" tests="2" failures="0" errors="0">
  <testsuite name="exp:direct" time="0.848" tests="2" failures="0" errors="0">
    <testcase classname="exp:direct" name="exp:direct float32 value" />
    <testcase classname="exp:direct" name="exp:direct float32 gradient" />
  </testsuite>
</testsuites>
