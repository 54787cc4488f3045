# frozen_string_literal: true

require_relative "helper"

# In blocking mode the kernel gives options and flags a meaning that readiness does not show.
class TestBuiltinSchedulerBlockingSockets < BuiltinSchedulerTest
  RECEIVES = {
    recv: ->(io) { io.recv(9) }, recvfrom: ->(io) { io.recvfrom(9).first }, recvmsg: ->(io) { io.recvmsg(9).first },
    sysread: ->(io) { io.sysread(9) }, readpartial: ->(io) { io.readpartial(9) },
    buffer: ->(io) { IO::Buffer.new(9).then { |buffer| buffer.get_string(0, buffer.read(io, 1)) } }
  }.freeze

  def time_limit(socket, option) = socket.setsockopt(:SOCKET, option, [0, 20_000].pack("l!2"))

  # The first part must not end the call, and the second must.
  def assert_needs_both_parts(pair, prepare = nil)
    assert_like_threads([false, "abcdef"]) do
      near, far = blocking(send(pair))
      prepare&.call(near)
      far.write("ab")
      receiving = start { yield near }
      sleep 0.01
      [receiving.done?, far.write("cdef") && receiving.value]
    end
  end

  %i[socket_pair tcp_pair].each do |pair|
    RECEIVES.each do |name, receive|
      define_method("test_#{name}_keeps_the_low_water_mark_of_a_#{pair}") do
        assert_needs_both_parts(pair, ->(socket) { socket.setsockopt(:SOCKET, :RCVLOWAT, 4) }, &receive)
      end
    end

    define_method("test_waitall_on_a_#{pair}") do
      assert_needs_both_parts(pair) { |io| io.recv(6, Socket::MSG_WAITALL) }
      assert_needs_both_parts(pair) { |io| io.recvmsg(6, Socket::MSG_WAITALL).first }
    end
  end

  def test_peeking_at_a_whole_message
    linux_only
    assert_needs_both_parts(:tcp_pair) { |io| io.recv(6, Socket::MSG_WAITALL | Socket::MSG_PEEK) }
  end

  def test_the_end_comes_below_the_low_water_mark
    assert_like_threads("ab") do
      near, far = blocking(tcp_pair)
      near.setsockopt(:SOCKET, :RCVLOWAT, 4)
      start { near.recv(9) }.tap { far.write("ab") && far.close }.value
    end
  end

  def test_a_receive_timeout_returns_the_part_that_came
    linux_only
    assert_like_threads(%w[ab cd]) do
      near, far = blocking(socket_pair)
      time_limit(near, :RCVTIMEO)
      first = far.write("ab") && near.recv(9, Socket::MSG_WAITALL)
      near.setsockopt(:SOCKET, :RCVLOWAT, 4)
      [first, far.write("cd") && near.recv(9)]
    end
  end

  def test_a_send_timeout_returns_the_count_that_went
    linux_only
    [->(io, text) { io.send(text, 0) }, ->(io, text) { io.sendmsg(text) }, ->(io, text) { io.syswrite(text) }].each do |transmit|
      assert_like_threads([true, true]) do
        near, far = blocking(socket_pair)
        time_limit(near, :SNDTIMEO)
        sent = Timeout.timeout(5) { transmit.call(near, "x" * 3_000_000) }
        [sent < 3_000_000, near.close || far.read.size == sent]
      end
    end
  end

  { send: "send(text, 0)", sendmsg: "sendmsg(text)", syswrite: "syswrite(text)", write: "write(text)" }.each do |name, call|
    define_method("test_a_hundred_large_calls_of_#{name}_wait_for_their_readers") do
      assert_program_like_threads(<<~RUBY, ["[[400000, 400000]]"])
        text = "x" * 400_000
        pairs = Array.new(100) { UNIXSocket.pair.each { it.nonblock = false } }
        senders = pairs.map { |near, _| start { near.#{call} } }
        p pairs.zip(senders).reverse.map { |(_, far), sender| [far.read(text.size).size, sender.value] }.uniq
      RUBY
    end
  end

  def test_a_hundred_receives_wait_for_whole_messages
    assert_program_like_threads(<<~RUBY, ['["ab"]'])
      pairs = Array.new(100) { UNIXSocket.pair.each { it.nonblock = false } }
      receivers = pairs.map { |near, far| far.write("a") && start { near.recv(2, Socket::MSG_WAITALL) } }
      p pairs.zip(receivers).reverse.map { |(_, far), receiver| far.write("b") && receiver.value }.uniq
    RUBY
  end

  [true, false].product(%i[send sendmsg]) do |nonblock, name|
    define_method("test_#{name}_to_a_free_peer_passes_one_to_a_full_peer#{"_in_blocking_mode" unless nonblock}") do
      linux_only
      assert_program(<<~RUBY, %w[1 free true false 1])
        require "tmpdir"
        Fiber.schedule do
          Dir.mktmpdir do |directory|
            full, free = %w[full free].map { |name| Socket.new(:UNIX, :DGRAM).tap { it.bind(Addrinfo.unix(File.join(directory, name))) } }
            filler = -> { Socket.new(:UNIX, :DGRAM).then { |io| 999.times.take_while { io.sendmsg_nonblock("x", 0, full.local_address, exception: false) == 1 } } }
            nil until filler.call.empty?
            sender = Socket.new(:UNIX, :DGRAM).tap { it.nonblock = #{nonblock} }
            stuck = start { sender.#{name}("x", 0, full.local_address) }
            p outcome { Timeout.timeout(5) { sender.#{name}("free", 0, free.local_address) / 4 } }
            puts free.recv_nonblock(9, exception: false), idle?, stuck.done?
            nil while full.recv_nonblock(9, exception: false) == "x"
            p stuck.value
          end
        end
      RUBY
    end
  end

  BROKEN_PIPES = {
    send: "reader, writer = UNIXSocket.pair; write = -> { loop { writer.send(text, 0) } }",
    write: "reader, writer = IO.pipe; write = -> { writer.write(text) }",
    fifo: "File.mkfifo(fifo = path + $$.to_s); reader = File.open(fifo, File::RDONLY | File::NONBLOCK); writer = File.open(fifo, 'w')
           write = -> { writer.write(text) }",
    copy_stream: "reader, writer = UNIXSocket.pair; File.write(path, text); write = -> { IO.copy_stream(path, writer) }"
  }.freeze

  BROKEN_PIPES.each do |name, arrange|
    define_method("test_#{name}_raises_sigpipe") do
      with_file do |path|
        program = <<~RUBY
          path, text = #{path.dump}, "x" * 3_000_000
          #{arrange}
          writer.nonblock = false
          writing = start(&write)
          reader.read(1000)
          reader.close
          p writing.value.then { it == Errno::ECONNRESET ? outcome(&write) : it }
        RUBY
        assert_program_like_threads("trap(:PIPE, 'SYSTEM_DEFAULT'); #{program}", [], status: :PIPE)
        assert_program_like_threads("caught = Thread::Queue.new; trap(:PIPE) { caught << true }; #{program}; p caught.pop(timeout: 5)", %w[Errno::EPIPE true])
      end
    end
  end
end
