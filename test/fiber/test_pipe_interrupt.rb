# frozen_string_literal: true

require "test/unit"

class TestFiberPipeInterrupt < Test::Unit::TestCase
  # Raises as the nth IO of a pipe returns from #initialize, where Ruby checks for interrupts. Returns the IOs so far.
  def interrupted_pipe(nth)
    ios = []
    trace = TracePoint.new(:c_return) do |point|
      raise Interrupt if point.method_id == :initialize && point.self.is_a?(IO) && (ios << point.self).size == nth
    end
    assert_raise(Interrupt) { trace.enable { IO.pipe } }
    ios
  end

  def test_no_io_keeps_a_descriptor_that_was_closed
    assert_equal [true], interrupted_pipe(1).map(&:closed?)
    assert_equal [true, true], interrupted_pipe(2).map(&:closed?)
  end

  def test_descriptor_that_initialize_has_closed_is_left_alone
    successor = nil
    kind = Class.new(IO) do
      define_method(:initialize) do |descriptor, mode|
        super(descriptor, mode)
        close
        successor = File.open(File::NULL)
        raise Interrupt
      end
    end
    assert_raise(Interrupt) { kind.pipe }
    assert_nothing_raised { successor.close }
  end

  def test_descriptor_that_no_io_took_is_closed
    given = nil
    kind = Class.new(IO) do
      define_method(:initialize) do |descriptor, _mode|
        given = descriptor
        raise Interrupt
      end
    end
    assert_raise(Interrupt) { kind.pipe }
    assert_raise(Errno::EBADF) { IO.for_fd(given, autoclose: false) }
  end
end
