!> host_fortran TASK MODEL.pt2 SETTINGS OUT: what test_bindings.py has a Fortran program do.
program host
  use, intrinsic :: iso_fortran_env
  use, intrinsic :: ieee_exceptions
  use mpi
  use omp_lib
  use torchloop
  implicit none

  character(4096) :: task, model, settings, out, message
  real(real32), target :: x(3, 8), y(2, 8)
  type(tl_trainer) :: trainer
  type(tl_predictor) :: predictor
  integer :: status

  call get_command_argument(1, task)
  call get_command_argument(2, model)
  call get_command_argument(3, settings)
  call get_command_argument(4, out)
  call make_batch(0)
  select case (task)
  case ("plain", "sections", "ranks")
    call train()
  case ("components")
    call components()
  case ("idle_first")
    call idle_first()
  case ("slopes")
    call slopes()
  case ("mistakes")
    call mistakes()
  case ("threads")
    call threads()
  case ("two_meetings")
    call two_meetings()
  case ("memory")
    call memory()
  end select

contains

  subroutine make_batch(update)
    integer, intent(in) :: update
    integer :: i
    x = reshape([(real(mod(7*i + 3*update, 17) - 8)/8, i=0, 23)], shape(x))
    y = reshape([(real(mod(5*i + update, 13) - 6)/8, i=0, 15)], shape(y))
  end subroutine

  !> The same 20 updates: as they are, from sections of other types, or split unevenly over three ranks.
  subroutine train()
    real(real64), target :: wide(5, 16), loss
    integer :: update, rank, first(0:3) = [1, 6, 6, 9]
    if (task == "ranks") then
      call MPI_Init(status)
      call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
      call trainer%create(model, settings, comm=MPI_COMM_WORLD)
      call trainer%step(x(:merge(2, 3, rank == 2), :), y, stat=status)
      if (status == 0) error stop "one rank's wrong shape is no failure on this one"
    else
      call trainer%create(model, settings)
    end if
    do update = 0, 19
      call make_batch(update)
      wide(1:5:2, 16:1:-2) = x
      if (task == "plain") call trainer%step(x, y, loss)
      if (task == "sections") call trainer%step(wide(1:5:2, 16:1:-2), [tl_array(y)], loss)
      if (task == "ranks") then
        call trainer%step(x(:, first(rank):first(rank + 1) - 1), y(:, first(rank):first(rank + 1) - 1), loss)
      end if
    end do
    call trainer%write_model(out)
    call trainer%destroy()
    print *, loss
    if (task == "ranks") call MPI_Finalize(status)
  end subroutine

  !> Prints the errors of a prediction on components of a derived type, and of one that was kept.
  subroutine components()
    type cell
      real(real32) :: other = 7, value = 0
    end type
    type(cell), target :: inputs(3, 8), outputs(2, 8)
    inputs%value = x
    call trainer%create(model, '{"checkpoints": {"directory": "'//trim(out)//'"}}')
    call trainer%keep("outputs", tl_array(outputs%value))
    call trainer%predict(x, y)
    call trainer%predict([tl_array(inputs%value)], [tl_array(outputs%value)])
    print *, maxval(abs(outputs%value - y))
    call trainer%save()
    call trainer%destroy()
    outputs%value = 0
    call trainer%create(model, '{"checkpoints": {"directory": "'//trim(out)//'"}}')
    call trainer%keep("outputs", tl_array(outputs%value))
    call trainer%resume()
    print *, maxval(abs(outputs%value - y)), maxval(abs(outputs%other - 7))
  end subroutine

  !> One update, in which only the last rank has rows. OUT is a folder for the weights and a checkpoint.
  subroutine idle_first()
    integer :: rank, ranks
    call MPI_Init(status)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, status)
    call trainer%create(model, '{"checkpoints": {"directory": "'//trim(out)//'"}}', comm=MPI_COMM_WORLD)
    call trainer%keep("y", tl_array(y))
    call trainer%resume()
    call trainer%step(x(:, :merge(8, 0, rank == ranks - 1)), y(:, :merge(8, 0, rank == ranks - 1)))
    call trainer%save()
    call trainer%write_model(trim(out)//"/weights.safetensors")
    call trainer%destroy()
    call MPI_Finalize(status)
  end subroutine

  subroutine slopes()
    real(real64) :: found(3, 2, 8), outputs(4, 8), row(2)
    call predictor%create(model)
    call predictor%jacobian(x, found)
    call predictor%predict(x, outputs(4:1:-2, :))
    call predictor%predict(x(:, 3), row)
    print '(*(es25.16))', found, outputs(4:1:-2, :), row
  end subroutine

  subroutine said()
    if (status == 0) message = "no failure"
    print '(a)', trim(message)
  end subroutine

  subroutine mistakes()
    type(tl_trainer) :: copy
    type(tl_counts) :: counts
    logical :: flags(3), halts
    real(real32) :: loss
    call trainer%step(x, y, stat=status, errmsg=message); call said()
    call trainer%create(model, settings)
    call trainer%step(transpose(x), y, stat=status, errmsg=message); call said()
    call trainer%step(x, y(:, :7), stat=status, errmsg=message); call said()
    call trainer%step(x > 0, y, stat=status, errmsg=message); call said()
    call trainer%step([tl_array(x), tl_array(x)], y, stat=status, errmsg=message); call said()
    call trainer%save(stat=status, errmsg=message); call said()
    call trainer%counts(counts)
    ! Its loss overflows, which must neither trap nor leave a flag.
    y = 1e30
    call ieee_set_flag(ieee_all, .false.)
    call trainer%step(x, y, loss)
    call ieee_get_flag(ieee_usual, flags)
    call ieee_get_halting_mode(ieee_overflow, halts)
    print *, counts%updates, any(flags), halts, omp_get_max_threads()
    copy = trainer
    call trainer%destroy()
    call copy%predict(x, y)
  end subroutine

  subroutine threads()
    real(real32) :: expected(2, 8)
    integer :: wrong
    call predictor%create(model)
    call predictor%predict(x, expected)
    wrong = 0
    !$omp parallel num_threads(4) reduction(+:wrong)
    block
      type(tl_predictor) :: own
      real(real32) :: found(2)
      integer :: i
      call own%create(model)
      do i = 0, 3999
        call own%predict(x(:, mod(i, 8) + 1), found)
        if (maxval(abs(found - expected(:, mod(i, 8) + 1))) > 1e-5) wrong = wrong + 1
      end do
      call own%destroy()
    end block
    !$omp end parallel
    print *, wrong
  end subroutine

  !> Two threads of rank 0 step a trainer each. Rank 1 joins one only once the other has failed.
  subroutine two_meetings()
    type(tl_trainer) :: both(2)
    integer :: rank, provided, i, waiting
    call MPI_Init_thread(MPI_THREAD_MULTIPLE, provided, status)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
    do i = 1, 2
      call both(i)%create(model, '{"timeout": 30}', comm=MPI_COMM_WORLD)
    end do
    if (rank == 0) then
      !$omp parallel do num_threads(2) private(status, message)
      do i = 1, 2
        call both(i)%step(x, y, stat=status, errmsg=message)
        if (status == 0) cycle
        print '(a)', trim(message)
        waiting = 3 - i
        call MPI_Send(waiting, 1, MPI_INTEGER, 1, 0, MPI_COMM_WORLD, status)
      end do
    else
      call MPI_Recv(waiting, 1, MPI_INTEGER, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, status)
      call both(waiting)%step(x, y)
    end if
    call both(3 - waiting)%step(x, y)
    do i = 1, 2
      call both(i)%destroy()
    end do
    call MPI_Finalize(status)
  end subroutine

  integer function resident_pages()
    integer :: unit, all
    open (newunit=unit, file="/proc/self/statm", action="read")
    read (unit, *) all, resident_pages
    close (unit)
  end function

  !> Prints the memory after each of three rounds. OUT is the number of creations in one.
  subroutine memory()
    integer :: round, i, creations
    read (out, *) creations
    do round = 1, 3
      do i = 1, creations
        call trainer%create(model, settings)
        call predictor%create(model)
        call trainer%step(x, y)
        call predictor%predict(x, y)
        if (i == creations) exit
        call trainer%destroy()
        call predictor%destroy()
      end do
      do i = 1, 500*creations
        call trainer%step(x, y)
        call predictor%predict(x(:, 1), y(:, 1))
      end do
      call trainer%destroy()
      call predictor%destroy()
      print *, resident_pages()
    end do
  end subroutine
end program
