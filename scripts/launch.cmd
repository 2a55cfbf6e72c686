@echo off
rem Runs launch.py with any Python 3. Each is tried, since python may only point to the Microsoft Store.
setlocal
set found=
for %%p in ("%PYTHON%" py python python3 "%~dp0..\.venv\Scripts\python.exe") do (
  if not defined found (
    call %%p -c "import venv" <nul >nul 2>nul
    if not errorlevel 1 set found=%%p
  )
)
if not defined found (
  echo needle needs Python 3.11 or later. Install it from python.org, or set PYTHON to its path. 1>&2
  exit /b 1
)
%found% "%~dp0launch.py" %*
