# frozen_string_literal: true

require_relative "helper"

# The first fiber that is woken to read also reads for those behind it. The
# results must be the same on a machine where no batch is made.
class TestBuiltinSchedulerBatchRead < BuiltinSchedulerTest
  COUNT = 8

  def batched = Fiber.scheduler.stats.fetch(:batched_reads)

  # Parks a fiber in `read` on each pair, and wakes them all at once by `sending`.
  # Yields the other fibers and their pairs inside the first, after its read.
  def round(read, sending: ->(writer) { writer.write("ab\ncd") }, pairs: Array.new(COUNT) { socket_pair })
    first_reader, first_writer = socket_pair
    others = nil
    first = start { first_reader.readpartial(1) && (yield others, pairs if block_given?) }
    others = pairs.map { |reader, _| start { read.call(reader) } }
    first_writer.write("-")
    pairs.each { |_, writer| sending.call(writer) }
    [first.value, others.map(&:value).uniq]
  end

  def batches? = scheduled { round(:getc.to_proc) && batched.positive? }

  def test_ios_own_reads_share_a_call
    omit "io_uring is refused here, or saves no time" unless batches?
    reads = [:gets.to_proc, ->(io) { io.read(2) }, ->(io) { io.readpartial(16_384) }, ->(io) { io.sysread(2) }, ->(io) { io.recv(2) }]
    assert_equal([COUNT + 1, COUNT + 1, COUNT + 1, 0, 0], reads.map { |read| scheduled { round(read) && batched } })
  end

  def test_a_few_reads_are_made_one_by_one
    assert_equal(0, scheduled { round(:gets.to_proc, pairs: Array.new(2) { socket_pair }) && batched })
  end

  def test_each_read_gets_what_it_asked_for_and_leaves_the_rest
    assert_like_threads([[%W[ab \ncd]], [["ab\n", "cd"]], [["ab\ncd", :wait_readable]], [["ab\ncd", :wait_readable]]]) do
      reads = [->(io) { [io.read(2), io.sysread(9)] }, ->(io) { [io.gets, io.readpartial(9)] }]
      reads += [9, 100_000].map { |size| ->(io) { [io.readpartial(size), io.recv_nonblock(9, exception: false)] } }
      reads.map { |read| round(read, pairs: Array.new(COUNT) { tcp_pair }).last }
    end
  end

  def test_the_end_of_the_stream_and_a_reset
    assert_like_threads([[EOFError], [Errno::ECONNRESET]]) do
      endings = [:close_write.to_proc, ->(writer) { writer.setsockopt(Socket::Option.linger(true, 0)) && writer.close }]
      endings.map { |sending| round(->(io) { io.readpartial(9) }, sending:, pairs: Array.new(COUNT) { tcp_pair }).last }
    end
  end

  def test_datagrams_keep_their_bounds
    assert_like_threads([["ab", EOFError, "cd"]]) do
      pairs = Array.new(COUNT) { UNIXSocket.pair(:DGRAM).each { |socket| @ios << socket } }
      sending = ->(writer) { ["abc", "", "cd"].each { |text| writer.send(text, 0) } }
      round(->(io) { Array.new(3) { outcome { io.readpartial(2) } } }, sending:, pairs:).last
    end
  end

  def test_a_cancelled_reader_loses_no_byte
    { ->(io) { io.gets } => :readpartial, ->(io) { io.readpartial(2) } => :read, ->(io) { io.sysread(2) } => :sysread }.each do |read, later|
      assert_in_fibers([["ab\ncd"], [nil, IOError]]) do
        round(read) do |others, pairs|
          others.each_slice(2) { |killed, raised| killed.kill && raised.cancel(IOError) }
          pairs.map { |reader, _| reader.public_send(later, 5) }.uniq
        end
      end
    end
  end

  def test_a_timeout_that_expires_meanwhile_loses_no_byte
    assert_in_fibers([nil, ["ab"]]) do
      round(->(io) { Timeout.timeout(1) { io.readpartial(2) } }) { Fiber.blocking { sleep 1.01 } && nil }
    end
  end

  def test_another_reader_meanwhile_gets_the_first_bytes
    assert_in_fibers([["a"], ["b"]]) do
      round(->(io) { io.readpartial(2)[0] }) { |_, pairs| pairs.map { |reader, _| Thread.new { reader.read_nonblock(1) } }.then { |all| Fiber.blocking { all.map(&:value).uniq } } }
    end
  end

  def test_a_close_meanwhile_raises
    assert_in_fibers([COUNT, [IOError]]) { round(:gets.to_proc) { |_, pairs| pairs.each { |reader, _| reader.close }.size } }
  end

  def test_the_gc_may_run_while_the_buffers_are_allocated
    assert_program(<<~RUBY, ['["a"]'])
      pairs = Array.new(6) { UNIXSocket.pair }
      Fiber.schedule do
        readers = pairs.map { |reader, _| start { reader.readpartial(9) } }
        pairs.each { |_, writer| writer.write("a") }
        GC.stress = true
        p readers.map(&:value).uniq.tap { GC.stress = false }
      end
    RUBY
  end

  def test_it_keeps_no_descriptor_and_works_in_a_forked_child
    assert_program(<<~RUBY, ['[["a"], true]'] * 3)
      def round
        before = open_descriptors
        pairs = Array.new(8) { UNIXSocket.pair }
        readers = pairs.map { |reader, _| start { reader.readpartial(9) } }
        pairs.each { |_, writer| writer.write("a") }
        p [readers.map(&:value).uniq, pairs.flatten.each(&:close) && open_descriptors == before]
      end
      Fiber.schedule do
        round
        Process.wait(fork { Fiber.set_scheduler(:builtin) && Fiber.schedule { round } })
        round
      end
    RUBY
  end
end
