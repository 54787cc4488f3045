# frozen_string_literal: true

require "ffi"
require "io/nonblock"
require_relative "native_helper"

# ffi keeps errno and a list of the calls under way for each native thread. A callback's error is stored in that list.
class TestFFI < NativeTest
  module C
    extend FFI::Library

    ffi_lib FFI::Library::LIBC
    callback :comparison, %i[pointer pointer], :int
    attach_function :qsort, %i[pointer size_t size_t comparison], :void
    attach_function :blocking_qsort, :qsort, %i[pointer size_t size_t comparison], :void, blocking: true
    attach_function :close, %i[int], :int
    attach_function :chdir, %i[string], :int
    attach_function :blocking_close, :close, %i[int], :int, blocking: true
    attach_function :blocking_chdir, :chdir, %i[string], :int, blocking: true
    attach_function :poll, %i[pointer ulong int], :int, blocking: true
    attach_function :read, %i[int pointer size_t], :ssize_t, blocking: true
  end

  NUMBERS = [*1..40].freeze

  { "a function" => :qsort, "a blocking function" => :blocking_qsort }.each do |kind, function|
    compare "callbacks of #{kind} wait, and return in any order" do
      results = strands(8) do |index|
        random = Random.new(index)
        Array.new(10) { at_depth(random.rand(6)) { sort(function) { sleep 0.0001 if random.rand(50).zero? } } }
      end
      assert_equal [[NUMBERS] * 10] * 8, results.map(&:value)
    end

    compare "a callback of #{kind} runs in its caller's strand" do
      results = strands(2) do |index|
        Thread.current[:index] = index
        seen = []
        3.times { sort(function, 2) { (seen << Thread.current[:index]) && sleep(0.002) } }
        seen
      end
      assert_equal [[0, 0, 0], [1, 1, 1]], results.map(&:value)
    end

    compare "callbacks of #{kind} compute" do
      results = strands(4) { |index| Array.new(5) { at_depth(index) { sort(function) { compute(1000) } } } }
      assert_equal [[NUMBERS] * 5] * 4, results.map(&:value)
    end

    compare "an error in a callback of #{kind} reaches its own caller" do
      gates = Array.new(6) { Thread::Queue.new }
      callers = strands(6) do |index|
        sort(function) do
          gates[index].pop
          raise "from #{index}" if index.even?
        end
      rescue RuntimeError => error
        error.message
      end
      wait_until { gates.all? { |gate| gate.num_waiting == 1 } }
      results = [0, 3, 2, 5, 1, 4].to_h { |index| gates[index].close && [index, callers[index].value] }
      assert_equal({ 0 => "from 0", 1 => NUMBERS, 2 => "from 2", 3 => NUMBERS, 4 => "from 4", 5 => NUMBERS }, results)
    end

    compare "a callback of #{kind} calls C again" do
      results = strands(4) do
        inner = nil
        [sort(function) { inner ||= sort(function) { sleep 0 } }, inner]
      end
      assert_equal [[NUMBERS, NUMBERS]] * 4, results.map(&:value)
    end

    compare "an Enumerator pauses in a callback of #{kind}" do
      results = strands(2) do
        steps = Enumerator.new { |out| sort(function, 2) { out << :compared } }
        [steps.next, sort(function) { nil }, loop { steps.next }]
      end
      assert_equal [[:compared, NUMBERS, [1, 2]]] * 2, results.map(&:value)
    end

    compare "Timeout in a callback of #{kind} leaves the other calls alone" do
      gate = Thread::Queue.new
      # ffi raises only the last callback's error, and two numbers take one callback.
      timed = strand { assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { sort(function, 2) { sleep } } } }
      other = strand { sort(function) { gate.pop } }
      timed.join
      gate.close
      assert_equal NUMBERS, other.value
    end

    compare "a kill in a callback of #{kind} leaves nothing behind for later calls" do
      gate = Thread::Queue.new
      *killed, kept = strands(4) { |index| at_depth(index) { sort(function) { gate.pop } } }
      wait_until { gate.num_waiting == 4 }
      killed.each(&:kill).each(&:join)
      later = strands(4) { |index| assert_raises(RuntimeError) { sort(function, 2) { gate.pop || raise(index.to_s) } }.message }
      gate.close
      assert_equal [NUMBERS, %w[0 1 2 3]], [kept.value, later.map(&:value)]
    end
  end

  { "a function" => %i[close chdir], "a blocking function" => %i[blocking_close blocking_chdir] }.each do |kind, (close, chdir)|
    failures = { Errno::EBADF => [close, -1], Errno::ENOTDIR => [chdir, File::NULL] }.to_a

    compare "errno of #{kind} outlasts a wait" do
      everyone = meeting(2)
      results = strands(2) do |index|
        C.public_send(*failures[index].last)
        everyone.call
        FFI.errno
      end
      assert_equal [Errno::EBADF::Errno, Errno::ENOTDIR::Errno], results.map(&:value)
    end

    compare "errno of #{kind} outlasts a computation" do
      everyone = meeting(2)
      results = strands(2) do |index|
        everyone.call
        Array.new(500) do
          C.public_send(*failures[index].last)
          compute(2000)
          FFI.errno
        end.uniq
      end
      assert_equal [[Errno::EBADF::Errno], [Errno::ENOTDIR::Errno]], results.map(&:value)
    end
  end

  compare "Timeout ends a blocking function" do
    results = strands(3) { assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { wait_for_ever } }.class }
    assert_equal [Timeout::Error] * 3, results.map(&:value)
  end

  compare "raise ends a blocking function" do
    assert_equal [IOError, :ensure], interrupted(->(thread) { once_in_c(thread).raise(IOError) }) { wait_for_ever }
  end

  compare "kill ends a blocking function" do
    assert_equal [:ensure], interrupted(->(thread) { once_in_c(thread).kill }) { wait_for_ever }
  end

  compare "blocking functions overlap", OVERLAPPING do
    pipes = Array.new(4) { IO.pipe.each { |io| release(io).nonblock = false } }
    readers = strands(4) do |index|
      buffer = FFI::MemoryPointer.new(8)
      buffer.read_bytes(C.read(pipes[index].first.fileno, buffer, 8))
    end
    assert_equal(%w[3 2 1 0], [3, 2, 1, 0].map { |index| pipes[index].last.write(index) && readers[index].value })
  end

  private

  def sort(function, count = NUMBERS.size)
    numbers = FFI::MemoryPointer.new(:int, count).write_array_of_int([*1..count].shuffle)
    C.public_send(function, numbers, count, 4) do |left, right|
      yield
      left.read_int <=> right.read_int
    end
    numbers.read_array_of_int(count)
  end

  # Moves ffi's record of the call along the machine stack, so that a stale pointer to it finds something else.
  def at_depth(depth, &) = depth.zero? ? yield : enum_for(:then).each { at_depth(depth - 1, &) }

  def wait_for_ever = C.poll(nil, 0, -1)

  def once_in_c(thread)
    wait_until { thread.backtrace_locations.first.base_label == "poll" }
    thread
  end
end
