! gfortran steps.f90 $(tracemerge flags) -o steps && tracemerge record -- ./steps
program steps
  implicit none
  character(len=16) :: name = "step"  ! trailing blanks are dropped
  integer :: step

  call tracemerge_begin("solve")
  do step = 1, 3
    call tracemerge_begin(name)
    call execute_command_line("sleep 0.05")  ! your work, and then a wait for the GPU
    call tracemerge_end()
  end do
  call tracemerge_end()
end program
