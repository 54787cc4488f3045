# frozen_string_literal: true

require "open3"
require "tmpdir"
require_relative "helper"

class TestOpen3 < LibraryTest
  test "commands overlap, and each fiber gets its own output and status" do
    Dir.mktmpdir do |chdir|
      File.mkfifo("#{chdir}/fifo")
      # Neither side of a FIFO opens without the other.
      commands = ["cat fifo; exit 3", "echo passed >fifo; echo written >&2; exit 4"].map do |script|
        Fiber.schedule { Open3.capture3("sh", "-c", script, chdir:) }
      end
      assert_equal([["passed\n", "", 3], ["", "written\n", 4]], commands.map(&:value).map { |out, err, status| [out, err, status.exitstatus] })
    end
  end

  test "input and output larger than a pipe arrive whole" do
    inputs = Array.new(5) { Random.bytes(1_000_000) }
    assert_equal [true] * 5, fibers(5) { |index| Open3.capture2("cat", stdin_data: inputs[index], binmode: true).first == inputs[index] }.map(&:value)
  end

  test "a fiber reads a pipeline that another one feeds" do
    Open3.pipeline_rw(%w[tr a-z A-Z], %w[sort]) do |input, output, children|
      reader = Fiber.schedule { output.read }
      input.write("b\na\n")
      input.close
      assert_equal ["A\nB\n", [0, 0]], [reader.value, children.map { |child| child.value.exitstatus }]
    end
  end

  test "timeouts leave the child usable" do
    Open3.popen2("cat") do |input, output, child|
      assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { output.gets } }
      assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { child.value } }
      assert_nil child.join(SHORT)
      input.puts "still here"
      assert_equal "still here\n", output.gets
    end
  end

  test "a killed child wakes its reader and its waiter" do
    Open3.popen2("cat") do |_input, output, child|
      waits = [Fiber.schedule { output.read }, Fiber.schedule { child.value.termsig }]
      assert_waiting({ io: 1, thread: 1 }, waits)
      Process.kill(:KILL, child.pid)
      assert_equal ["", Signal.list["KILL"]], waits.map(&:value)
    end
    assert_equal "again", Open3.capture2("cat", stdin_data: "again").first
  end
end
