@"%~dp0launch.cmd" train %*
