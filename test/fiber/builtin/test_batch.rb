# frozen_string_literal: true

require_relative "helper"

# The first fiber that is woken to read also reads for those behind it, and their replies
# go out together. The results must be the same on a machine where no batch is made.
class TestBuiltinSchedulerBatch < BuiltinSchedulerTest
  COUNT = 8

  def setup
    super
    needs_method(Fiber::BuiltinScheduler, :stats)
  end

  def batched(what = :batched_reads) = Fiber.scheduler.stats.fetch(what)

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

  def needs_batches = batches? || omit("io_uring is refused here, or saves no time")

  # Each fiber but the last reads, and calls `reply`. The last is given the others and their pairs, while those wait for the flush.
  def replying(reply, pairs: Array.new(COUNT) { socket_pair })
    last_reader, last_writer = socket_pair
    others = pairs.map { |socket, _| start { socket.readpartial(1) && reply.call(socket) } }
    last = start { last_reader.readpartial(1) && (yield others, pairs if block_given?) }
    [*pairs.map(&:last), last_writer].each { |peer| peer.write("-") }
    [last.value, others.map(&:value).uniq]
  end

  def received(pairs, size) = Fiber.blocking { pairs.map { |_, peer| Timeout.timeout(20) { peer.read(size) } }.uniq }

  def test_reads_share_a_call
    needs_batches
    reads = [:gets.to_proc, ->(io) { io.read(2) }, ->(io) { io.readpartial(65_536) }, ->(io) { IO::Buffer.new(2).read(io, 2) }]
    assert_equal([COUNT + 1] * 4, reads.map { |read| scheduled { round(read) && batched } })
  end

  def test_only_the_first_reply_to_the_same_socket_shares_a_call
    needs_batches
    replies = [->(io) { io.write("a") }, ->(io) { io.write("a") && io.write("b") }, ->(_) { socket_pair.first.write("a") },
               ->(io) { Fiber.blocking { io.write("a") } }, ->(io) { io.write_nonblock("a") }, ->(io) { io.write("a" * 20_000) }]
    assert_equal([COUNT, COUNT, 0, 0, 0, 0], replies.map { |reply| scheduled { replying(reply) && batched(:batched_writes) } })
  end

  def test_more_replies_than_one_batch_holds
    assert_like_threads([[nil, [2]], ["ab"]]) do
      pairs = Array.new(100) { socket_pair }
      [replying(->(io) { io.write("ab") }, pairs:), received(pairs, 2)]
    end
  end

  def test_a_reply_does_not_wait_for_a_fiber_that_keeps_the_thread
    assert_in_fibers([["a"], [1]]) { replying(->(io) { io.write("a") }) { |_, pairs| received(pairs, 1) } }
  end

  def test_a_later_write_does_not_pass_a_reply
    writes = [->(io) { io.write("b") }, ->(io) { io.write_nonblock("b") }, ->(io) { io.send("b", Socket::MSG_DONTWAIT) },
              ->(io) { io.dup.then { |copy| copy.write("b") && copy.close } }]
    writes.each do |write|
      assert_in_fibers([["ab"], [1]]) do
        replying(->(io) { io.write("a") }) { |_, pairs| pairs.each { |socket, _| write.call(socket) } && received(pairs, 2) }
      end
    end
  end

  def test_a_reply_is_what_a_shared_buffer_was
    assert_in_fibers(("a".."h").to_a) do
      buffer = IO::Buffer.new(1)
      letters = ("a".."h").to_a
      replying(->(io) { buffer.set_string(letters.shift) && buffer.write(io, 1) }) { |_, pairs| received(pairs, 1).sort }.first
    end
  end

  def test_a_reply_is_sent_before_the_process_drops_its_fibers
    ["exit!(true)", "exec(*%w[true])", "Process.daemon(true, true)"].each do |ending|
      assert_process(<<~RUBY, ['["a"]'], message: ending)
        pairs = Array.new(9) { UNIXSocket.pair }
        Process.wait(fork do
          Fiber.set_scheduler(:builtin)
          pairs.drop(1).each { |socket, _| Fiber.schedule { socket.readpartial(1) && socket.write("a") } }
          Fiber.schedule { pairs[0][0].readpartial(1) && #{ending} }
          pairs.rotate.each { |_, peer| peer.write("-") }
        end)
        p pairs.drop(1).map { |socket, peer| socket.close || peer.read }.uniq
      RUBY
    end
  end

  def test_a_reply_is_what_the_string_was
    assert_in_fibers(["a" * 100]) do
      text = "a" * 100
      replying(->(io) { io.write(text) }) { |_, pairs| text.tr!("a", "b") && (GC.start || received(pairs, 100)) }.first
    end
  end

  def test_a_reply_outlasts_a_kill_an_exception_and_a_close
    [->(strand, _) { strand.kill }, ->(strand, _) { strand.done? || strand.cancel(IOError) }, ->(_, socket) { socket.close },
     ->(_, socket) { socket.close_write }, ->(_, socket) { socket.shutdown }].each do |ending|
      assert_in_fibers(["a"]) do
        replying(->(io) { io.write("a") }) { |others, pairs| others.zip(pairs.map(&:first)).each { |both| ending.call(*both) } && received(pairs, 1) }.first
      end
    end
  end

  def test_a_killed_flush_sends_its_bytes_once
    assert_in_fibers(["a"]) do
      replying(->(io) { (io.sync = false) || (io << "a").flush }) do |others, pairs|
        others.each(&:kill)
        pairs.map { |socket, peer| socket.close || peer.read }.uniq
      end.first
    end
  end

  def test_an_expired_timeout_does_not_strike_a_reply
    assert_in_fibers([nil, [1]]) { replying(->(io) { Timeout.timeout(0.01) { Fiber.blocking { sleep 0.02 } && io.write("a") } }) }
  end

  def test_a_reply_that_does_not_fit_is_whole
    assert_like_threads([[16_000], [16_000]]) do
      pairs = Array.new(COUNT) { socket_pair.each { |socket| socket.setsockopt(:SOCKET, :SNDBUF, 1) } }
      readers = pairs.map { |_, peer| start { peer.read(16_000).count("a") } }
      [replying(->(io) { io.write("a" * 16_000) }, pairs:).last, readers.map(&:value).uniq]
    end
  end

  def test_a_reply_to_a_closed_peer_raises_and_signals
    assert_program_like_threads(<<~RUBY, ["[Errno::EPIPE]", "true"])
      signals = Thread::Queue.new
      trap(:PIPE) { signals << true }
      pairs = Array.new(8) { UNIXSocket.pair }
      writers = pairs.map { |socket, _| start { socket.readpartial(1) && socket.write("a") } }
      pairs.each { |_, peer| peer.close_read || peer.write("-") }
      p writers.map(&:value).uniq, signals.pop
    RUBY
  end

  def test_no_writer_runs_between_a_new_fiber_and_its_creator
    assert_in_fibers(%i[started created]) do
      log = []
      replying(->(io) { io.write("a") && (log << :replied) }) do
        log.clear
        Fiber.schedule { log << :started }
        (log << :created).dup
      end.first
    end
  end

  def test_a_forked_child_sends_no_reply_again
    assert_program(<<~RUBY, ['["a"]'])
      pairs = Array.new(9) { UNIXSocket.pair }
      pairs.drop(1).each { |socket, _| Fiber.schedule { socket.readpartial(1) && socket.write("a") && socket.close } }
      Fiber.schedule { pairs[0][0].readpartial(1) && Process.wait(fork { sleep 0.01 }) }
      pairs.rotate.each { |_, peer| peer.write("-") }
      scheduler.run
      p pairs.drop(1).map { |_, peer| peer.read }.uniq
    RUBY
  end

  def test_a_few_reads_are_made_one_by_one
    assert_equal(0, scheduled { round(:gets.to_proc, pairs: Array.new(2) { socket_pair }) && batched })
  end

  def test_each_read_gets_what_it_asked_for_and_leaves_the_rest
    assert_like_threads([[%W[ab \ncd]], [%W[ab\n cd]], [["ab\ncd", :wait_readable]], [["ab\ncd", :wait_readable]]]) do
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
    reads = { :gets.to_proc => :readpartial, ->(io) { io.readpartial(2) } => :read, ->(io) { io.readpartial(65_536) } => :read_nonblock,
              ->(io) { io.sysread(2) } => :sysread, ->(io) { io.recv(2) } => :recv }
    reads.each do |read, later|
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

  def test_a_close_meanwhile_raises
    assert_in_fibers([COUNT, [IOError]]) { round(:gets.to_proc) { |_, pairs| pairs.each { |reader, _| reader.close }.size } }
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
