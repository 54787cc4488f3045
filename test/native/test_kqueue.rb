# frozen_string_literal: true

require_relative "../../build/src/test/fiber/builtin/helper"
require "pty"

# What the behaviours of kqueue.c could break. Only for a Ruby that is linked with it.
class TestKqueueEmulation < BuiltinSchedulerTest
  def test_this_ruby_and_its_children_use_kqueue
    assert_equal :kqueue, scheduled(&:backend)
    assert_program("p scheduler.backend", %w[:kqueue])
  end

  # Each socket is often readable and writable in one batch, with nobody waiting for one of the two.
  def test_traffic_in_both_directions_keeps_the_queue
    with_file do |log|
      assert_program(<<~RUBY, ["[3000000]", "1"], env: { "KQUEUE_LOG" => log })
        readers = Array.new(8) { UNIXSocket.pair }.flatten.map do |socket|
          start { 10.times { socket.write("." * 300_000) && sleep(0.001) } && socket.close_write }
          start { (1..).lazy.map { |turn| sleep(0.001) if (turn % 5).zero?; socket.read(50_000) }.take_while(&:itself).sum(&:size) }
        end
        p readers.map(&:value).uniq, File.readlines(ENV["KQUEUE_LOG"]).size
      RUBY
    end
  end

  def test_the_backlog_overflows_unless_the_server_accepts
    program = <<~RUBY
      server = TCPServer.new("127.0.0.1", 0)
      connect = -> { outcome { TCPSocket.new("127.0.0.1", server.addr[1]) } }
      clients = Array.new(130) { connect.call }
      p clients.count(Errno::ECONNRESET)
      server.accept
      p connect.call.class
    RUBY
    assert_program_like_threads(program, %w[2 TCPSocket])
  end

  def test_a_named_fifo_keeps_saying_that_it_has_ended
    [false, true].each do |nonblock|
      assert_like_threads([%W[a\n b\n c\n], nil, "", nil]) do
        with_file do |path|
          File.mkfifo(path += ".fifo")
          start { File.open(path, "w") { |fifo| %W[a\n b\n c\n].each { |line| sleep(0.02) && fifo.syswrite(line) } && sleep(0.02) } }
          File.open(path) do |fifo|
            fifo.nonblock = nonblock
            [fifo.readlines, fifo.read(1), fifo.read, fifo.gets]
          end
        end
      end
    end
  end

  def test_a_read_of_a_named_fifo_can_be_cancelled
    with_file do |path|
      File.mkfifo(path += ".fifo")
      assert_waits("x") { closing(File.open(path, "r+")).then { |fifo| [-> { fifo.read(1) }, -> { File.write(path, "x") }] } }
    end
  end

  def test_a_terminal_that_has_hung_up_stays_ready
    assert_like_threads([true, true, true]) do
      master, terminal = closing(PTY.open)
      start { sleep(0.01) && master.close }
      Array.new(3) { terminal.wait_readable == terminal }
    end
  end

  def test_eprototype_is_a_reset
    assert_program(<<~RUBY, ["[Errno::ECONNRESET]"], env: { "KQUEUE_SWITCHES" => "+eprototype" })
      socket, peer = UNIXSocket.pair
      peer.close
      writes = [-> { socket.write("a") }, -> { socket.write("a", "b") }, -> { socket.syswrite("a") }]
      p [true, false].flat_map { |nonblock| (socket.nonblock = nonblock).then { writes.map { |write| start(&write).value } } }.uniq
    RUBY
  end

  def test_a_stopped_child_neither_ends_a_wait_nor_makes_it_spin
    assert_program_like_threads(<<~RUBY, %w[true false 3])
      pid = spawn("kill -STOP $$; exit 3")
      sleep 0.001 until File.read("/proc/\#{pid}/status").match?(/^State:.T/)
      waiter = start { Process.wait2(pid).last.exitstatus }
      p idle?, waiter.done?
      Process.kill(:CONT, pid)
      p waiter.value
    RUBY
  end
end
