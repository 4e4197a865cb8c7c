!> Burgers' equation on a ring, with an eddy viscosity that takes an iteration to find. The solver
!> learns that closure while it runs, and then runs on the learnt one, beside a twin on the true one.
!>
!> fortran MODEL.pt2 SETTINGS.json. It goes on from its last checkpoint, to the same bits.
program solver
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use torchloop
  implicit none(type, external)

  integer, parameter :: all_cells = 256, learning_steps = 6000, all_steps = 8000
  real(real64), parameter :: pi = acos(-1.0_real64), dx = 2*pi/all_cells, dt = 1e-3_real64
  type(tl_trainer) :: trainer
  real(real64), allocatable, target :: u(:), twin(:)
  real(real64), allocatable :: x(:), faces(:, :), stress(:, :)
  real(real64) :: loss, sums(2)
  integer, target :: step = 0
  integer :: rank, ranks, cells, i
  character(4096) :: model, settings
  logical :: resumed

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  x = [(i*dx, i=rank*all_cells/ranks, (rank + 1)*all_cells/ranks - 1)]
  cells = size(x)
  u = sin(x)
  twin = u
  allocate (stress(1, cells + 1))

  call get_command_argument(1, model)
  call get_command_argument(2, settings)
  call trainer%create(model, settings, comm=MPI_COMM_WORLD)
  call trainer%keep("u", tl_array(u))
  call trainer%keep("twin", tl_array(twin))
  call trainer%keep("step", tl_array(step))
  call trainer%resume(resumed)
  if (resumed .and. rank == 0) print '(a, i0)', "resumed at step ", step

  do while (step < all_steps)
    faces = faces_of(twin)
    stress(1, :) = true_stress(faces(1, :), faces(2, :))
    call advance(twin)
    if (step < learning_steps) then
      u(:) = twin
      call trainer%push(faces, stress)
      call trainer%train(loss)
    else
      faces = faces_of(u)
      call trainer%predict(faces, stress)
      call advance(u)
    end if
    step = step + 1
    if (mod(step, 500) /= 0) cycle
    call trainer%save()
    if (rank == 0 .and. step <= learning_steps) print '(a, i0, a, es9.2)', "step ", step, ", loss", loss
    flush (6)
  end do

  sums = [sum((u - twin)**2), sum(twin**2)]
  call MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD)
  if (rank == 0) print '(a, es24.16)', "relative error on the learnt closure:", sqrt(sums(1)/sums(2))
  call trainer%write_model("run/model.pt2")
  call trainer%destroy()
  call MPI_Finalize()

contains

  !> The mean and a tenth of the slope of a field at each face of this rank's cells.
  function faces_of(field) result(found)
    real(real64), intent(in) :: field(:)
    real(real64) :: found(2, cells + 1), wide(0:cells + 1)
    integer :: left, right
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
    wide(1:cells) = field
    call MPI_Sendrecv(field(cells), 1, MPI_DOUBLE_PRECISION, right, 0, wide(0), 1, &
                      MPI_DOUBLE_PRECISION, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(field(1), 1, MPI_DOUBLE_PRECISION, left, 1, wide(cells + 1), 1, &
                      MPI_DOUBLE_PRECISION, right, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    found(1, :) = (wide(1:) + wide(:cells))/2
    found(2, :) = (wide(1:) - wide(:cells))/dx/10
  end function

  !> Its viscosity depends on the stress itself.
  elemental real(real64) function true_stress(speed, slope) result(found)
    real(real64), intent(in) :: speed, slope
    integer :: round
    found = 0
    do round = 1, 30
      found = slope*(0.5_real64 + 0.2_real64*speed**2 + tanh(abs(found)))
    end do
  end function

  !> One step under the current faces and stress, and a force that travels round the ring.
  subroutine advance(field)
    real(real64), intent(inout) :: field(:)
    real(real64) :: flux(cells + 1)
    flux = faces(1, :)**2/2 - stress(1, :)
    field = field + dt*((flux(:cells) - flux(2:))/dx + 0.5_real64*sin(x - step*dt))
  end subroutine
end program
