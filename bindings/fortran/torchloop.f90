!> torchloop for Fortran 2018: train a PyTorch model and predict with it, inside a running solver.
!>
!> x(features, rows) here is [rows, features] in PyTorch. An array may have real32, real64 or integers,
!> any rank, and strides. For several, give a list: [tl_array(u), tl_array(v)]. As in allocate, stat and
!> errmsg are optional, and without stat a failure stops the program. See docs/fortran.md.
module torchloop
  use, intrinsic :: iso_c_binding
  implicit none(type, external)
  private
  public :: tl_trainer, tl_predictor, tl_array, tl_counts

  !> Refers to an array, which needs the target attribute.
  type, bind(c) :: tl_array
    private
    type(c_ptr) :: data
    integer(c_int32_t) :: type, rank
    integer(c_int64_t) :: shape(15), strides(15)
    integer(c_int32_t) :: in_fortran_order, on_device
    type(c_ptr) :: stream
  end type

  !> With device_stream, x lies on the model's device, and is used in that stream's order.
  !> A pointer has the compiler refuse what has no lasting address. gfortran would copy an array such
  !> as cells%t for any procedure that is not bind(c).
  interface tl_array
    type(tl_array) function tl_fortran_real32(x, device_stream) bind(c)
      import
      real(c_float), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function

    type(tl_array) function tl_fortran_real64(x, device_stream) bind(c)
      import
      real(c_double), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function

    type(tl_array) function tl_fortran_int8(x, device_stream) bind(c)
      import
      integer(c_int8_t), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function

    type(tl_array) function tl_fortran_int16(x, device_stream) bind(c)
      import
      integer(c_int16_t), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function

    type(tl_array) function tl_fortran_int32(x, device_stream) bind(c)
      import
      integer(c_int32_t), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function

    type(tl_array) function tl_fortran_int64(x, device_stream) bind(c)
      import
      integer(c_int64_t), dimension(..), pointer, intent(in) :: x
      integer(c_intptr_t), intent(in), optional :: device_stream
    end function
  end interface

  type, bind(c) :: tl_counts
    integer(c_int64_t) :: updates, steps, samples, stored
  end type

  type :: tl_trainer
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy, step, evaluate, push, train, predict, jacobian, counts
    procedure :: keep, resume, save, write_model
  end type

  type :: tl_predictor
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create => create_predictor, destroy => destroy_predictor
    procedure :: predict => run_predictor, run => run_predictor, jacobian => predictor_jacobian
  end type

  !> An argument's arrays as C takes them.
  type :: list
    type(c_ptr) :: first
    integer(c_int) :: count
    type(tl_array) :: own
  end type

  abstract interface
    integer(c_int) function on_handle(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function

    integer(c_int) function on_arrays(handle, x, inputs, y, outputs) bind(c)
      import
      type(c_ptr), value :: handle, x, y
      integer(c_int), value :: inputs, outputs
    end function

    integer(c_int) function for_loss(handle, x, inputs, y, targets, loss) bind(c)
      import
      type(c_ptr), value :: handle, x, y
      integer(c_int), value :: inputs, targets
      real(c_double), intent(inout) :: loss
    end function

    integer(c_int) function for_slopes(handle, x, inputs, slopes) bind(c)
      import
      type(c_ptr), value :: handle, x, slopes
      integer(c_int), value :: inputs
    end function

    integer(c_int) function on_value(handle, value) bind(c)
      import
      type(c_ptr), value :: handle, value
    end function
  end interface

  procedure(on_handle), bind(c) :: tl_trainer_destroy, tl_trainer_save, tl_predictor_destroy
  procedure(on_arrays), bind(c) :: tl_trainer_push, tl_trainer_predict, tl_predictor_run
  procedure(for_loss), bind(c) :: tl_trainer_step, tl_trainer_evaluate
  procedure(for_slopes), bind(c) :: tl_trainer_jacobian, tl_predictor_jacobian
  procedure(on_value), bind(c) :: tl_trainer_train, tl_trainer_counts, tl_trainer_resume

  interface
    integer(c_int) function tl_trainer_create_fortran(made, model, settings, comm) bind(c)
      import
      type(c_ptr), intent(out) :: made
      character(kind=c_char), intent(in) :: model(*), settings(*)
      type(*), intent(in), optional :: comm
    end function

    integer(c_int) function tl_predictor_create(made, model, settings) bind(c)
      import
      type(c_ptr), intent(out) :: made
      character(kind=c_char), intent(in) :: model(*), settings(*)
    end function

    integer(c_int) function tl_trainer_keep(handle, name, array) bind(c)
      import
      type(c_ptr), value :: handle, array
      character(kind=c_char), intent(in) :: name(*)
    end function

    integer(c_int) function tl_trainer_write_model(handle, path) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: path(*)
    end function

    type(c_ptr) function tl_fortran_arrays(given, own, count) bind(c)
      import
      type(*), dimension(..), intent(in), target :: given
      type(tl_array), intent(out), target :: own
      integer(c_int), intent(out) :: count
    end function

    type(c_ptr) function tl_last_error() bind(c)
      import
    end function

    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  !> settings is a JSON file or JSON text. comm is a communicator of mpi or of mpi_f08.
  subroutine create(self, model, settings, comm, stat, errmsg)
    class(tl_trainer), intent(inout) :: self
    character(*), intent(in) :: model
    character(*), intent(in), optional :: settings
    type(*), intent(in), optional :: comm
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (c_associated(self%handle)) then
      call fail('this trainer has been created already; destroy it first', stat, errmsg)
      return
    end if
    call report(tl_trainer_create_fortran(self%handle, for_c(model), for_c(settings), comm), &
                stat, errmsg)
  end subroutine

  !> It writes no checkpoint.
  subroutine destroy(self, stat, errmsg)
    class(tl_trainer), intent(inout) :: self
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call report(tl_trainer_destroy(self%handle), stat, errmsg)
    self%handle = c_null_ptr
  end subroutine

  !> One update. loss is a real32 or a real64, and gets the mean of all ranks.
  subroutine step(self, x, y, loss, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), intent(in), target, optional :: y
    class(*), intent(out), optional :: loss
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call find_loss(tl_trainer_step, self%handle, x, y, loss, stat, errmsg)
  end subroutine

  !> The loss in eval mode, with no update.
  subroutine evaluate(self, x, y, loss, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), intent(in), target, optional :: y
    class(*), intent(out), optional :: loss
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call find_loss(tl_trainer_evaluate, self%handle, x, y, loss, stat, errmsg)
  end subroutine

  !> Copies samples into the replay buffer.
  subroutine push(self, x, y, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), intent(in), target, optional :: y
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    call list_of(x, in)
    call list_of(y, out)
    call report(tl_trainer_push(self%handle, in%first, in%count, out%first, out%count), &
                stat, errmsg)
  end subroutine

  !> One update on a batch from the replay buffer.
  subroutine train(self, loss, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    class(*), intent(out), optional :: loss
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    real(c_double), target :: value
    value = 0
    call report(tl_trainer_train(self%handle, c_loc(value)), stat, errmsg)
    call give(value, loss, stat, errmsg)
  end subroutine

  subroutine predict(self, x, y, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), target :: y
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    call list_of(x, in)
    call list_of(y, out)
    call report(tl_trainer_predict(self%handle, in%first, in%count, out%first, out%count), &
                stat, errmsg)
  end subroutine

  !> Fills slopes(inputs, outputs, rows).
  subroutine jacobian(self, x, slopes, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), target :: slopes
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    call list_of(x, in)
    call list_of(slopes, out)
    call report(tl_trainer_jacobian(self%handle, in%first, in%count, out%first), stat, errmsg)
  end subroutine

  subroutine counts(self, found, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    type(tl_counts), intent(out), target :: found
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    found = tl_counts(0, 0, 0, 0)
    call report(tl_trainer_counts(self%handle, c_loc(found)), stat, errmsg)
  end subroutine

  !> Has checkpoints hold tl_array(u), an array or a number that must stay where it is.
  subroutine keep(self, name, array, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    character(*), intent(in) :: name
    type(tl_array), intent(in), target :: array
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call report(tl_trainer_keep(self%handle, for_c(name), c_loc(array)), stat, errmsg)
  end subroutine

  !> Goes on from the newest checkpoint, if there is one.
  subroutine resume(self, found, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    logical, intent(out), optional :: found
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    integer(c_int), target :: was_found
    was_found = 0
    call report(tl_trainer_resume(self%handle, c_loc(was_found)), stat, errmsg)
    if (present(found)) found = was_found /= 0
  end subroutine

  subroutine save(self, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call report(tl_trainer_save(self%handle), stat, errmsg)
  end subroutine

  !> A .pt2 for predictors, Python and ONNX; or a .pt or .safetensors with the weights alone.
  subroutine write_model(self, path, stat, errmsg)
    class(tl_trainer), intent(in) :: self
    character(*), intent(in) :: path
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call report(tl_trainer_write_model(self%handle, for_c(path)), stat, errmsg)
  end subroutine

  subroutine create_predictor(self, model, settings, stat, errmsg)
    class(tl_predictor), intent(inout) :: self
    character(*), intent(in) :: model
    character(*), intent(in), optional :: settings
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (c_associated(self%handle)) then
      call fail('this predictor has been created already; destroy it first', stat, errmsg)
      return
    end if
    call report(tl_predictor_create(self%handle, for_c(model), for_c(settings)), stat, errmsg)
  end subroutine

  subroutine destroy_predictor(self, stat, errmsg)
    class(tl_predictor), intent(inout) :: self
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call report(tl_predictor_destroy(self%handle), stat, errmsg)
    self%handle = c_null_ptr
  end subroutine

  subroutine run_predictor(self, x, y, stat, errmsg)
    class(tl_predictor), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), target :: y
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    call list_of(x, in)
    call list_of(y, out)
    call report(tl_predictor_run(self%handle, in%first, in%count, out%first, out%count), &
                stat, errmsg)
  end subroutine

  !> Fills slopes(inputs, outputs, rows).
  subroutine predictor_jacobian(self, x, slopes, stat, errmsg)
    class(tl_predictor), intent(in) :: self
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), target :: slopes
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    call list_of(x, in)
    call list_of(slopes, out)
    call report(tl_predictor_jacobian(self%handle, in%first, in%count, out%first), stat, errmsg)
  end subroutine

  subroutine list_of(given, arrays)
    type(*), dimension(..), intent(in), target, optional :: given
    type(list), intent(out), target :: arrays
    arrays%first = c_null_ptr
    arrays%count = 0
    if (present(given)) arrays%first = tl_fortran_arrays(given, arrays%own, arrays%count)
  end subroutine

  subroutine find_loss(find, handle, x, y, loss, stat, errmsg)
    procedure(for_loss) :: find
    type(c_ptr), intent(in) :: handle
    type(*), dimension(..), intent(in), target :: x
    type(*), dimension(..), intent(in), target, optional :: y
    class(*), intent(out), optional :: loss
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(list), target :: in, out
    real(c_double) :: value
    call list_of(x, in)
    call list_of(y, out)
    value = 0
    call report(find(handle, in%first, in%count, out%first, out%count, value), stat, errmsg)
    call give(value, loss, stat, errmsg)
  end subroutine

  subroutine give(value, loss, stat, errmsg)
    real(c_double), intent(in) :: value
    class(*), intent(out), optional :: loss
    integer, intent(inout), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (.not. present(loss)) return
    select type (loss)
    type is (real(c_double))
      loss = value
    type is (real(c_float))
      loss = real(value, c_float)
    class default
      call fail('loss must be a real32 or a real64', stat, errmsg)
    end select
  end subroutine

  !> An array and no string, since gfortran keeps the length of such a result where threads share it.
  function for_c(text)
    character(*), intent(in), optional :: text
    character(kind=c_char), allocatable :: for_c(:)
    for_c = [c_null_char]
    if (present(text)) for_c = transfer(trim(text)//c_null_char, for_c)
  end function

  subroutine report(status, stat, errmsg)
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (present(stat)) stat = 0
    if (status /= 0) call fail_as_c_has(tl_last_error(), int(strlen(tl_last_error())), stat, errmsg)
  end subroutine

  subroutine fail_as_c_has(text, length, stat, errmsg)
    type(c_ptr), intent(in) :: text
    integer, intent(in) :: length
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    character(length, c_char), pointer :: message
    call c_f_pointer(text, message)
    call fail(message, stat, errmsg)
  end subroutine

  subroutine fail(message, stat, errmsg)
    character(*), intent(in) :: message
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (.not. present(stat)) error stop 'torchloop: '//message
    stat = 1
    if (present(errmsg)) errmsg = message
  end subroutine
end module
