@echo off
rem Runs launch.py with any Python 3.
setlocal
set found=
for %%p in ("%PYTHON%" py python python3 "%~dp0..\.venv\Scripts\python.exe") do call :try %%p
if not defined found (
  echo needle needs Python 3.11 or later. Install it from python.org, or set PYTHON to its path. 1>&2
  exit /b 1
)
%found% "%~dp0launch.py" %*
exit /b %errorlevel%

rem A Python must prove itself, since python may be a stub that only points to the Microsoft Store.
rem It runs in its own cmd, since it may also be a batch file, as in pyenv.
:try
if defined found exit /b
cmd /d /c @%1 -c "import sys, venv; sys.exit(42)" <nul >nul 2>nul
if %errorlevel% == 42 set found=%1
exit /b
