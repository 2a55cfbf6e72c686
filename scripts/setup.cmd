@"%~dp0launch.cmd" setup %*
