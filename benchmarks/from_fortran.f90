!> A step and a prediction of `tiny` from Fortran. It answers as `benchmarks --serve` does.
program from_fortran
  use, intrinsic :: iso_fortran_env
  use torchloop
  implicit none(type, external)

  integer, parameter :: repeats = 20000
  character(4096) :: folder, name
  real(real32) :: x(2, 32), y(1, 32), predicted(1)
  real(real64) :: loss
  type(tl_trainer) :: trainer
  type(tl_predictor) :: predictor
  logical :: has_trainer = .false.
  integer(int64) :: start, finish, rate
  integer :: i, status

  x = reshape([(real(mod(i, 7))/4, i=0, 63)], shape(x))
  y(1, :) = x(1, :)*x(2, :)
  call get_environment_variable("TORCHLOOP_ARCHIVES", folder)
  call predictor%create(trim(folder)//"/tiny.pt2", '{"device": "cpu"}')
  print '(a)', '{"language": "Fortran"}'
  do
    flush (output_unit)
    read (*, '(a)', iostat=status) name
    if (status /= 0) exit
    if (name == "forget") then
      if (has_trainer) call trainer%destroy()
      has_trainer = .false.
      cycle
    end if
    if (.not. has_trainer) call trainer%create(trim(folder)//"/tiny.pt2", '{"device": "cpu"}')
    has_trainer = .true.
    call run(repeats/4)
    call system_clock(start, rate)
    call run(repeats)
    call system_clock(finish)
    print '(3a, es14.7, a, es14.7, a)', '{"name": "', trim(name), '", "ms": ', &
      1e3_real64*(finish - start)/rate/repeats, ', "result": ', loss, '}'
  end do

contains

  subroutine run(count)
    integer, intent(in) :: count
    if (index(name, "call_step/") == 1) then
      do i = 1, count
        call trainer%step(x, y, loss)
      end do
      call trainer%predict(x(:, 2), predicted)
    else
      do i = 1, count
        call predictor%predict(x(:, 2), predicted)
      end do
    end if
    loss = predicted(1)
  end subroutine
end program
